"""The one gate in front of every action: policy, then analysis, then approval, then the audit record."""
