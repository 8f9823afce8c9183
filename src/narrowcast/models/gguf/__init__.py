"""Language models as llama.cpp knows them: one row for each architecture, which is read both ways."""
