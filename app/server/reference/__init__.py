"""The API's own reference: an OpenAPI document, and a page that shows it."""
