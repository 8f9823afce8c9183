"""Following stored tensors through a loader, without their values."""
