from narrowcast.cli import main

main()
