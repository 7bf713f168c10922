"""All knowledge of the formats that earlier releases stored."""

PLAN_FILES = ADAPTER, CASCADE = "adapter.npz", "cascade.npz"  # which `plan.npz` replaced
