"""The valid checkpoints that each runtime fails on. SGLang's take a package of their own."""
