"""Plans a data set's features within a budget.

Review decisions are ignored, so that a retrain keeps the plan and its cached features.
"""
