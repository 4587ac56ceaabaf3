"""The regression gate: `nox -s gate -- BASE HEAD`."""
