"""A regular package, since a dependency installs one of this name that hides a bare folder."""
