"""Package the facts in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

config = ConfigParser(delimiters=["="])
config.read("settings.ini", encoding="utf-8")
facts = config["DEFAULT"]

setup(
    name=facts["lib_name"],
    version=facts["version"],
    description=facts["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=facts["author"],
    keywords=facts["keywords"],
    license="Apache-2.0",
    python_requires=f">={facts['min_python']}",
    packages=[*find_packages(include=["geep_nb*"]), "geep_nb.experiments"],
    # The installed command runs these notebooks, so they travel inside the package.
    package_dir={"geep_nb": "geep_nb", "geep_nb.experiments": "nbs/experiments"},
    package_data={"geep_nb": ["resources/*", "py.typed"], "geep_nb.experiments": ["*.ipynb"]},
    install_requires=facts["requirements"].split(),
    extras_require={"dev": facts["dev_requirements"].split()},
    entry_points={"console_scripts": facts["console_scripts"].split()},
)
