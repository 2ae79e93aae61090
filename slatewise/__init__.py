"""Streaming features and intent-diversified slates, on Kafka and Feast."""
