"""Reading and writing files of clouds and meshes."""
