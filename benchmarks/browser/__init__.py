"""Exported files in headless Chromium. Run `npm install` in tests/deployment first."""
