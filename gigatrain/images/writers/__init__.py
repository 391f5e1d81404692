"""Results as files that viewers open. Each is read by region, and appears only when complete."""

from gigatrain.images.writers.colours import class_colour
from gigatrain.images.writers.dicom_seg import write_dicom_seg
from gigatrain.images.writers.geojson import write_boxes, write_geojson
from gigatrain.images.writers.ome_tiff import valid_xml, write_ome_tiff
from gigatrain.images.writers.volumes import write_nifti, write_seg_nrrd

__all__ = [
    "class_colour",
    "valid_xml",
    "write_boxes",
    "write_dicom_seg",
    "write_geojson",
    "write_nifti",
    "write_ome_tiff",
    "write_seg_nrrd",
]
