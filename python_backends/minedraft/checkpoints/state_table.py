"""The entries of a recurrent cache group's block table, which the scheduler writes and the kernels read.

The table has an entry for each block of positions, as for KV. The first is the number of the sequence's own state.
A later entry is ignored unless it is negative, and then concerns the state after its block's last token:

    save_entry(n)     the pass that computes that token also writes the state after it to saved state n
    restore_entry(n)  a pass that starts after that token starts from saved state n

A worker stores the saved states after those of the running sequences.
"""


def save_entry(saved_state: int) -> int:
    return -2 - 2 * saved_state  # -1 marks an entry that is not sent


def restore_entry(saved_state: int) -> int:
    return -3 - 2 * saved_state


def saved_state_of(entry: int) -> int:
    """Returns the saved state that a negative entry names."""
    return (-2 - entry) // 2


def is_save(entry: int) -> bool:
    return entry < -1 and entry % 2 == 0


def is_restore(entry: int) -> bool:
    return entry < -1 and entry % 2 == 1
