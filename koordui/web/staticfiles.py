from whitenoise.storage import CompressedManifestStaticFilesStorage


class StaticStorage(CompressedManifestStaticFilesStorage):
    # No asset refers to another, and scanning Plotly's script for references would slow every start.
    patterns = ()
    keep_only_hashed_files = True
