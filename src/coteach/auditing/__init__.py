"""Detection of label errors from arrays. `auditor.LabelAuditor` is the entry point, and
`docs/method.md` explains the model."""
