"""The stored forms of models and cases."""
