"""All knowledge of the formats that earlier releases stored."""
