from support.review import (  # noqa: F401
    class_run,
    deferred_retraining,
    review_run,
    server,
    start_server,
)
