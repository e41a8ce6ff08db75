"""Samples for the climate emulator: from ClimateBench's NetCDF files, from NPZ files, or made up."""
