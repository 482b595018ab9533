"""Bundles: the folders with `serving.properties` that DJL calls model directories."""
