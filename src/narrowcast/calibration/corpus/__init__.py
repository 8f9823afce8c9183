"""Reading data sets as they are published: a container gives records, and a record gives text, a chat or token ids."""
