"""Pictures of filters, and plots of losses."""
