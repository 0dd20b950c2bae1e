"""Message passing and mean field in float64, at any temperature."""
