"""Metrics, label audits, energy evaluations and their reports."""
