"""gradmend in a test suite and on a build server: the pytest plugin, GitHub's annotations and SARIF."""
