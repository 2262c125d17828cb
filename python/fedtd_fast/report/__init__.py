"""A study's tables, figures and page. `build.write_report` makes them from the study's folder alone."""
