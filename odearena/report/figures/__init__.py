"""The figures. Importing one of these modules imports seaborn, which is slow."""
