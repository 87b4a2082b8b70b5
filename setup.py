"""Supply the fields that pyproject.toml declares as dynamic, from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))
package = settings["package"]

setup(
    version=package["version"],
    install_requires=package["requirements"].split(),
    extras_require={name: requirements.split() for name, requirements in settings["extras"].items()},
    entry_points={"console_scripts": [package["console_scripts"]]},
)
