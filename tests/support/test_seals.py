from quantize_tool.support.seals import is_unchanged, write_sealed


def test_any_changed_byte_or_another_owner_breaks_the_seal(tmp_path):
    write_sealed(path := tmp_path / "a.toml", "scheme = 'ttq'", "recipe")
    assert is_unchanged(path, "recipe") and not is_unchanged(path, "report")
    (link := tmp_path / "link").symlink_to(path)
    assert not is_unchanged(link, "recipe")
    sealed = path.read_bytes()
    changed = [sealed[:at] + b"~" + sealed[at + 1 :] for at in range(len(sealed))]
    for content in (*changed, sealed + b"\n", sealed[:-1], b""):
        path.write_bytes(content)
        assert not is_unchanged(path, "recipe")
