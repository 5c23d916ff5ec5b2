"""Other libraries' arrays and streams, and keeping their memory alive while we use it."""
