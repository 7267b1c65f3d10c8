"""Fewer states for hidden variables: without those that are impossible, and with equivalent ones merged."""
