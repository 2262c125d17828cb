"""A craft shapes the updates that attackers send, whatever their trigger and their data."""
