"""Many patterns against many names, in time that follows their sum and not their product."""
