"""Training a bundle on a dataset. Nothing here needs the web stack or a database."""
