"""The routes, with a FastAPI router for each subject. The API reference follows from their declarations."""
