"""The dashboard: public static files, and data endpoints that require the admin key."""
