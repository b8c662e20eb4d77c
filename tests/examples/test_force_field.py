import force_field


def test_the_learned_field_relaxes_molecules(monkeypatch):
    molecules = force_field.molecules
    monkeypatch.setattr(force_field, "molecules", lambda _: molecules(8))
    before, after = force_field.main(steps=60)
    assert after < before / 4
