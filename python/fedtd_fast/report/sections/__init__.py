"""One function per section of the page. Each returns a section with no blocks when the study lacks its data."""
