"""The audit's hyperparameters. `docs/method.md` has the equations and an ablation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AuditConfig:
    # The logit sources, with the prior share of each in the blend.
    classifier_shares: tuple[float, float, float] = (0.55, 0.3, 0.15)  # ridge, discriminant, vote
    ordinal_share: float = 0.3  # beside those, where the classes are ordered
    landmark_count: int = 1024
    ridge_penalty: float = 0.7
    score_floor: float = 0.03  # added to a score before its logarithm
    # Many rows have finer structure than the landmarks resolve, so the neighbours' residuals
    # correct the ridge, by a share that is half of its limit at `residual_rows`.
    residual_share: float = 0.8
    residual_rows: int = 8000
    vote_temperature: float = 0.2
    covariance_shrinkage: float = 0.15  # of the discriminant, and of whitening

    # Labels alone barely separate an uncertain classifier from noise. So the sum of the blend's
    # weights is shrunk to `sharpness`, the value that calibrates most data.
    sharpness: float = 3.9
    # The classifiers' penalties shrink their margins below these counts: in all, and per class.
    sharpness_rows: int = 200
    sharpness_class_rows: int = 24
    sharpness_strength: float = 0.3  # under instance dependence
    share_strength: float = 0.003

    # Instance-dependent noise. An `instance_dependence` of 0 leaves that hypothesis out.
    instance_dependence: float = 0.4
    max_margin_slope: float = 0.25
    refit_count: int = 5
    label_share: float = 0.1  # of a refit's targets
    likelihood_scale: float = 0.07  # nats per wrong label, for a unit of a hypothesis's log odds

    # Pooling the hypotheses.
    dependence_log_odds: float = 1.5  # before the likelihood: people's mistakes depend on the image
    overlap_discount: float = 10  # of those log odds, for the overlap bias
    overlap_margin: float = 0.4  # times the overlap: the interval's margin for model error
    default_noise_rate: float = 0.05  # where the rate is not identifiable
    min_plain_weight: float = 0.25
    max_ambiguity: float = 0.027  # at which a class's reliability is a half

    # A user's probabilities are better calibrated than the ridge's scores, and are never refitted.
    given_sharpness: float = 2.7
    given_plain_weight: float = 0.6

    min_suspect_probability: float = 0.2
    annotator_vote_weight: float = 0.5  # Votes split on hard images, which the posterior reflects.

    max_copy_distance: float = 1 / 3
    copy_gap: float = 1.5
    max_set_share: float = 1 / 3  # of a class
    scene_agreement: float = 0.75

    outlier_threshold: float = 2.75  # in robust standard deviations
    outlier_shrinkage: float = 0.6
    outlier_cluster_size: int = 40  # A smaller cluster, far from all other rows, is isolated.
    outlier_similarity: float = 0.8  # relative to the median, below which a row is isolated
    doubt_weight: float = 0.5  # beside the distance, in `predict`
    false_alarm_rate: float = 0.02  # of `predict`, on held-out training rows


DEFAULT_CONFIG = AuditConfig()
