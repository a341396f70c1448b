"""The host's own roots, as they are read for a guest's trust store."""

import warnings

import pytest
from cryptography import x509

from stockade.gate.network import authority


def test_reading_them_silences_its_own_warnings_and_no_others(monkeypatch):
    def load(content):
        warnings.warn("an old root", stacklevel=2)
        warnings.warn("the caller's, meanwhile", stacklevel=1)

    monkeypatch.setattr(x509, "load_der_x509_certificate", load)
    with pytest.warns(UserWarning, match="meanwhile") as seen:
        assert authority._roots.__wrapped__(authority.verifier())
    assert "an old root" not in {str(each.message) for each in seen}
