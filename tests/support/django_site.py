"""The Django project that the recipe speaks of, on a database of its own."""

from tests.support.recipes import recipe, write_files

MODELS = """
from django.db import models

class Order(models.Model):
    confirmed = models.BooleanField(default=False)
"""
URLS = """
import shop_views
from django.urls import path

urlpatterns = [path("order", shop_views.place_order), path("progress", shop_views.progress)]
"""
WSGI = """
import os
from django.core.wsgi import get_wsgi_application

os.environ["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
application = get_wsgi_application()
"""


def create_site(folder, postgres, **database_settings):
    """Gives the name of its database."""
    name = postgres.create_database()
    postgres.sql("CREATE TABLE shop_order (id serial PRIMARY KEY, confirmed boolean)", database=name)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "USER": "postgres"}
    settings = {
        "DATABASES": {"default": database | {"HOST": "127.0.0.1", "PORT": postgres.port} | database_settings},
        "INSTALLED_APPS": ["shop"],
        "ROOT_URLCONF": "mysite.urls",
        "ALLOWED_HOSTS": ["127.0.0.1"],
        "SECRET_KEY": "for tests",
        "DEBUG_PROPAGATE_EXCEPTIONS": True,
    }
    files = {
        "mysite/settings.py": "".join(f"{key} = {value!r}\n" for key, value in settings.items()),
        "mysite/urls.py": URLS,
        "mysite/wsgi.py": WSGI,
        "shop/__init__.py": "",
        "shop/models.py": MODELS,
        "shop_agent.py": recipe("shop_agent.py"),
        "shop_views.py": recipe("shop_views.py"),
    }
    write_files(folder, files)
    return name
