pytest_plugins = ["halfcheck.plugin"]
