"""Settings, and how presets, files and flags combine."""
