"""A saved run: its formats, predicting, calibrating and exporting."""
