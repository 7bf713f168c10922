"""The stages of a run, in order: prepare, embed, audit, fit, evaluate, save."""
