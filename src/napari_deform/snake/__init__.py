"""2D shapes: trained snakes (Fenster 2000)."""
