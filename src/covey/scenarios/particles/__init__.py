"""The multi-particle tasks of Lowe et al. (2017), with the rules they have in VMAS."""
