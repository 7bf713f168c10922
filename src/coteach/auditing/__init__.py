"""Label errors from arrays alone. `auditor.LabelAuditor` is the entry point, and `docs/method.md`
explains the model."""
