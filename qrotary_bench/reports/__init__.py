"""Statistics, tables and pages from the records of runs. Nothing here touches a model."""
