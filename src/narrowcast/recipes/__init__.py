"""Which layers get which precision, as users and other tools say it."""
