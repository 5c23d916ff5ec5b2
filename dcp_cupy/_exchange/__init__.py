"""Exchanges between ranks, each written once over a group and its device's ops."""
