"""From records to statistics, tables and pages. Nothing here touches a model."""
