"""Recording what a runtime of diffusion models took, in the table that ships with the package."""

import msgspec

from narrowcast.runtimes.diffusion.evidence import family_verdicts, table_name

from support import ROOT


def record(runtime, rows):
    """Replace the `Verdicts` of these families, and keep the others."""
    by_kind = {row.kind: row for row in (*family_verdicts(runtime), *rows)}
    lines = [msgspec.json.encode(by_kind[kind]) + b"\n" for kind in sorted(by_kind)]
    (ROOT / "src/narrowcast/runtimes/diffusion" / table_name(runtime)).write_bytes(b"".join(lines))


def broken_promises(runtime, rows):
    """What the table promises of these families, and a new run of the judge did not bear out."""
    recorded = {row.kind: row for row in family_verdicts(runtime)}
    broken = []
    for row in rows:
        if row.unbuilt:
            broken.append(f"{row.kind}: {row.unbuilt}")
        for case in recorded[row.kind].passed if row.kind in recorded else ():
            if case in row.failed:
                broken.append(f"{row.kind}, {case}: {row.failed[case]}")
    return broken
