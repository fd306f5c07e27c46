"""What one kind of bundle, such as a CPU's or an accelerator's, adds to the shared parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen


@frozen(kw_only=True)
class Kind:
    """`engine` is C that defines these static functions. Each but `close` gives 0 or an error code.

        int NAME_engine_open(NAME_bundle *, const NAME_bundle_config *)
        void NAME_engine_close(NAME_bundle *)
        int NAME_engine_write(NAME_bundle *, int slot, size_t offset, const void *, size_t size)
        int NAME_engine_read(NAME_bundle *, int slot, size_t offset, void *, size_t size)
        int NAME_engine_copy(NAME_bundle *, int to, size_t to_offset, int from, size_t from_offset,
                             size_t size)
        int NAME_engine_launch(NAME_bundle *, int program)
        int NAME_engine_wait(NAME_bundle *)

    `open` gets a bundle of zero bytes and weights that are checked, and leaves every slot zeroed.
    `close` follows a failed `open` too. The others act in order, and need not be done until `wait`
    returns, which is called after a failure too. No size is 0, and `copy` has two different slots.
    An engine may point `bundle->detail` at the text of its last error.
    """

    #: The manifest's "target", and a few words of the same for the header's first line.
    target: Mapping[str, Any]
    made_for: str
    engine: str
    #: Its own files, by name.
    files: Mapping[str, bytes] = field(factory=dict)
    #: What the C compiler is given beside the caller's code and NAME.c, and the names for its -l.
    sources: Sequence[str] = ()
    libraries: Sequence[str] = ()
    #: C for the header: before the interface, and as members of `NAME_bundle`.
    declarations: str = ""
    members: str = ""
    #: What `NAME_bundle_config.device` points to. Null must choose a default.
    device_type: str = "void"
    #: How much memory the caller gives it. Never zero, since C has no empty array.
    memory_bytes: int = 1
    #: The most tasks that it gives the caller's pool at once.
    threads: int = 1
    #: Whether its programs run on the caller's own tensors, by slot, where `bundle->lent` has them.
    borrows: bool = False
    #: More keys for the manifest.
    manifest: Mapping[str, Any] = field(factory=dict)
    #: Whether NAME.o is all that the caller links. The C then goes in the header, not in NAME.c,
    #: and embedded weights are the kind's to define.
    is_object: bool = False
    #: Whether it has the function `NAME`, whose caller finds each tensor at its slot's offset.
    has_offsets: bool = False
